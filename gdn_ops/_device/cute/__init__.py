"""CuTe DSL device functions. Importing one of these modules imports the DSL."""
