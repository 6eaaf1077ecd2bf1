"""The protocols and the closed loop."""
