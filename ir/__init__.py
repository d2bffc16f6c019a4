"""The graph and the schedule, their text form and their verifier. Imports nothing else of Headrace."""
