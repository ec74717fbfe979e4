"""The page, its routes, and everything else that `kame serve` puts on its port."""
