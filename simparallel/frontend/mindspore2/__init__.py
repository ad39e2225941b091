"""What MindSpore 2 adds to 1.7, or has changed. The alias offers each module's `__all__`."""
