"""Which idle page leaves next: by tenant's share, by priority, and by what has been learnt of reuse."""
