"""The only home of other libraries' private names. Each module is imported when it is used."""
