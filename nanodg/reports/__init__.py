"""What is shown to the user: tables, figures, and the published accuracies beside them."""
