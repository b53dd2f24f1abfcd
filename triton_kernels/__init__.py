"""The passes of csrc/, in Triton."""
