"""The cases of native graphs: a package for each format, with its `generate_cases(golden, tier)`."""
