"""What each field fixes: file formats, rules, scorers and demo data. One package for each script."""
