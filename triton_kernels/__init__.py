"""The passes of csrc/, in Triton, under the same names. csrc/ explains the math and the records."""
