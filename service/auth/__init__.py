"""Who may call, and what they may do: decided once, for every binding."""
