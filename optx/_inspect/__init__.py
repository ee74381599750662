"""Reading, editing and summarising a state, from outside the step."""
