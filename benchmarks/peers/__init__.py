"""Every public feature, timed in the ways users call it beside its fastest peer."""
