"""`check_target` and `check_draft`, which tell an author what is wrong with a model of their own."""
