"""The scalar operations of a stage, in the forms and instructions that suit a GPU."""
