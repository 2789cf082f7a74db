"""The course of `warpsmith learn`: exercises that the emulator grades. docs/learn/exercises.md goes with it."""
