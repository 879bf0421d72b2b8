"""A joiner's steps with the updates of a plain allreduce, by the arithmetic that the group used."""

from paceline.comm.allreduce.flat import FlatOptimizer, flat_steppers, slot_count
from paceline.comm.allreduce.host import Host
from paceline.comm.base import TrainContext, step_whole
from paceline.recovery.catchup.replay import Delivery


class DenseSteps:
    """A group's way of stepping may change whenever it forms, so each delivery names its own."""

    def __init__(self, context: TrainContext) -> None:
        self._context = context
        self._flat: FlatOptimizer | None = None

    def repeat(self, delivery: Delivery) -> None:
        context, replica = self._context, self._context.replica
        if "chunks" in delivery:
            self._flat = self._flat or self._flatten()
            self._flat.repeat(delivery["touched"], delivery["chunks"])
            replica.mirror()
            return
        self.close()
        means = {
            index: replica.layout.entries[index].conform(mean.to(replica.parameters[index].device))
            for index, mean in delivery["means"].items()
        }
        step_whole(context, means)

    def close(self) -> None:
        flat, self._flat = self._flat, None
        if flat:
            flat.export()
            self._context.replica.unhouse()

    def _flatten(self) -> FlatOptimizer:
        context = self._context
        if not (steppers := flat_steppers(context)):
            raise ValueError("its device or optimizer cannot step as the others' do")
        host = Host(0, [0], context.replica.layout, slot_count(context, steppers))
        flat = FlatOptimizer(context, host, steppers)
        for member in context.optimizers.members:
            member.state.clear()
        return flat
