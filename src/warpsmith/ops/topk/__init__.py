"""The k largest or smallest elements of each row."""
