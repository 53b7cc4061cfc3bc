"""Carries the plan out. `loop.reconcile` is the way in, and docs/launching.md says why it is safe."""
