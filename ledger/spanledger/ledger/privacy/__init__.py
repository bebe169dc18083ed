"""What is taken out of text before it is kept or exported. docs/operate/privacy.md has the promises."""
