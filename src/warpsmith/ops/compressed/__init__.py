"""What products by quantized and by sparse weights share."""
