"""A run from request to report: the plan, and the stages that every recipe shares."""
