"""mpi4py prefers the large-count functions, even on an MPI that has none. Prints what it was given."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, other = world.rank, 1 - world.rank
results = []

values = array("i", [rank + 1] * 4)
world.Allreduce(MPI.IN_PLACE, values)
results.append(list(values))

gathered = array("i", [0] * 5)
world.Allgatherv(array("i", [rank + 7] * (2 + rank)), [gathered, [2, 3], [0, 2], MPI.INT])
results.append(list(gathered))

exchanged = array("i", [0] * (2 + 2 * rank))
for _ in range(3):
    sent = [array("i", [rank] * 3), [1, 2], [0, 1], MPI.INT]
    world.Ialltoallv(sent, [exchanged, [1 + rank] * 2, [0, 1 + rank], MPI.INT]).Wait()
results.append(list(exchanged))

if rank:
    world.send("word", other)
else:
    results.append(world.recv(source=other))

try:
    MPI.COMM_SELF.Bcast((MPI.buffer.fromaddress(4096, 2**31 + 1), MPI.BYTE))
    results.append("any count")
except MPI.Exception as refusal:
    results.append(refusal.Get_error_class())

if not rank:
    print(results)
