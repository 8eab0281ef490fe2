"""The Inductor backend. `backend` lists the rewrites, and `compiler` calls Inductor."""
