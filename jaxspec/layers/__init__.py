"""The transformer parts that targets and drafts share."""
