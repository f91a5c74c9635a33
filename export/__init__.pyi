from .editing.repairing import repair as repair
from .editing.repairing import set_thresholds as set_thresholds
from .exporters.model_file import to_onnx as to_onnx
from .exporters.sam import export_sam as export_sam
from .models.recipe import Recipe as Recipe
from .models.side_model import SideModel as SideModel
from .models.side_model import load as load
from .training.fitting import fit as fit
