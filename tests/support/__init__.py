"""What tests share: helpers, oracles, the emulator and the work of each rank."""
