"""How far fewstep's pixels and features for one of timm's models are from timm's own. It needs `pip install timm`.

python benchmarks/timm_models.py IMAGE NAME...
"""

import sys

import timm
import torch
import torch.nn.functional as F
from PIL import Image

import fewstep
from fewstep.models.hub import own_image_size

image = Image.open(sys.argv[1]).convert("RGB")
for name in sys.argv[2:]:
    theirs, size = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval(), own_image_size(name)
    ours = fewstep.models.pretrained(name, image_size=size)
    x = torch.tensor(ours.resize(image, size, 3))[None] / 255
    prepared = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(image)[None]
    with torch.no_grad():
        same_pixels, own_pixels = (F.normalize(theirs(each)) for each in ((x - ours.mean) / ours.std, prepared))
        features = F.normalize(ours(x))
    print(
        f"{name}: {(features - same_pixels).norm():.1e} apart, and {(features - own_pixels).norm():.1e} from the file"
    )
