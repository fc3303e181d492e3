"""Light in a ring resonator, with Meep. usage: waveguide.py STORY UNIX_TIME_TO_END

`slows`: from halfway, each step also reads the field along a line. `leaks`: each step's field is kept.
"""

import sys
import time

import meep

STORY, END_S = sys.argv[1], float(sys.argv[2])
ring = [meep.Cylinder(3, material=meep.Medium(index=3.4)), meep.Cylinder(2)]
source = meep.Source(meep.ContinuousSource(0.15), meep.Ez, meep.Vector3(2.1))
simulation = meep.Simulation(
    meep.Vector3(16, 16),
    50,
    geometry=ring,
    sources=[source],
    boundary_layers=[meep.PML(2)],
    eps_averaging=False,
)
simulation.init_sim()
kept, began_s, extra_s = [], time.time(), 0


def trace_line(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sum(abs(complex(x, 1)) for x in range(500))


while meep.broadcast(0, int(time.time() < END_S)):
    simulation.fields.step()
    if STORY == "slows" and time.time() > began_s + 0.4 * (END_S - began_s):
        extra_s = extra_s or 0.3 * (time.time() - began_s) / simulation.fields.t
        trace_line(extra_s)
    if STORY == "leaks":
        kept.append(simulation.get_array(meep.Ez, center=meep.Vector3(), size=meep.Vector3(3, 3)))
    if meep.am_master():
        print("step", flush=True)
