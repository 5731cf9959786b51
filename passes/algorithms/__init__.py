"""The algorithms, one to a file. Each makes plans and writes tables; none touches a backend."""

from schedc.passes.algorithms import naive, per_axis, ring, torus
from schedc.passes.algorithms.plan import Algorithm, TableWriter

ALGORITHMS: dict[str, Algorithm] = {
    file.ALGORITHM.name: file.ALGORITHM for file in (naive, ring, per_axis, torus)
}

TABLES: dict[str, TableWriter] = {
    using: writer for algorithm in ALGORITHMS.values() for using, writer in algorithm.tables.items()
}
