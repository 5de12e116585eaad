"""Everything between an optimizer's groups and a back end: checks, state, plans and the step."""
