"""Reading files for `import`: finding the JSON objects, decoding their spans, and accounting for broken parts."""
