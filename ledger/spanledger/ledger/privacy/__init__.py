"""What is taken out of text before it is kept or exported. docs/privacy.md has the promises."""
