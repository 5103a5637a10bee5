"""`edge rollout`: tries a version on copies of live traffic then on growing shares, and promotes it or goes back."""
