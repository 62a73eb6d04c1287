"""What the guard, the Seeder and the recorder share. It imports only the standard library."""
