"""The types that formats, models and back ends share."""
