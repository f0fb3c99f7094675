"""Data sets that are listed in tables: CSV manifests and Parquet files."""
