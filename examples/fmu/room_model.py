"""Stands in for a model from Modelica or Simulink. Make an FMU of it with:

pythonfmu build -f room_model.py
"""

from pythonfmu import Fmi2Causality, Fmi2Slave, Real


class Room(Fmi2Slave):
    """Time is in hours, temperatures in degrees, and power in kW."""

    def __init__(self, **options):
        super().__init__(**options)
        self.inside, self.outside, self.power = 20.0, 5.0, 0.0
        self.register_variable(Real("inside", causality=Fmi2Causality.output))
        self.register_variable(Real("outside", causality=Fmi2Causality.input))
        self.register_variable(Real("power", causality=Fmi2Causality.input))

    def do_step(self, current_time, step_size):
        self.inside += step_size * (self.power - 0.2 * (self.inside - self.outside))
        return True
