"""Other tools' formats: TensorBoard's files in both directions, CSV and Parquet."""
