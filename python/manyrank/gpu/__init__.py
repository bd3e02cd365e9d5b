"""Recording a real GPU. All of it runs from a bare checkout, with only Python and torch."""
