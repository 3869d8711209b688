"""COCO's classes, for weights and datasets that do not list them with their ids."""

from ota_jax.data.dataset import Category

_THING_NAMES = """
person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant stop_sign
parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella
handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat baseball_glove
skateboard surfboard tennis_racket bottle wine_glass cup fork knife spoon bowl banana apple
sandwich orange broccoli carrot hot_dog pizza donut cake chair couch potted_plant bed
dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink
refrigerator book clock vase scissors teddy_bear hair_drier toothbrush
"""
_THING_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})

COCO_CLASSES = tuple(
    Category(name.replace("_", " "), category_id)
    for name, category_id in zip(_THING_NAMES.split(), _THING_IDS, strict=True)
)

_STUFF_ENTRIES = """
92:banner 93:blanket 95:bridge 100:cardboard 107:counter 109:curtain 112:door-stuff
118:floor-wood 119:flower 122:fruit 125:gravel 128:house 130:light 133:mirror-stuff 138:net
141:pillow 144:platform 145:playingfield 147:railroad 148:river 149:road 151:roof 154:sand
155:sea 156:shelf 159:snow 161:stairs 166:tent 168:towel 171:wall-brick 175:wall-stone
176:wall-tile 177:wall-wood 178:water-other 180:window-blind 181:window-other 184:tree-merged
185:fence-merged 186:ceiling-merged 187:sky-other-merged 188:cabinet-merged 189:table-merged
190:floor-other-merged 191:pavement-merged 192:mountain-merged 193:grass-merged 194:dirt-merged
195:paper-merged 196:food-other-merged 197:building-other-merged 198:rock-merged
199:wall-other-merged 200:rug-merged
"""
PANOPTIC_CLASSES = COCO_CLASSES + tuple(
    Category(name, int(category_id), thing=False)
    for category_id, name in (entry.split(":") for entry in _STUFF_ENTRIES.split())
)
