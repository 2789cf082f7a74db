"""The implicit GEMM for sm_90."""
