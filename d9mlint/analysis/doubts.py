"""Why the analysis could not see something, and the libraries that are not worth a word."""

import re
from enum import Enum
from functools import cache


class Reason(Enum):
    """Each value heads one line of the summary."""

    CODE = "code that could not be found or followed"
    LIBRARY = "libraries with no table"
    SETTINGS = "settings that could not be read"
    SEED = "seeds that could not be traced"
    OPTION = "options that could not be read"
    ORDER = "sets whose order varies if they hold strings"
    BUDGET = "code beyond the analysis's bounds"


# Calls that take in settings of a format that is not read.
UNREAD_SETTINGS = re.compile(
    r"configparser\.\w*ConfigParser|configobj\.ConfigObj|pyhocon\.ConfigFactory\.parse_\w+"
    r"|gin\.(config\.)?parse_config\w*|(mmengine|mmcv)\.[\w.]*Config\.fromfile"
)
_REPORTING = """
    aim alive_progress altair bokeh clearml codecarbon colorama coloredlogs colorlog comet_ml dllogger dvclive
    fastprogress folium gradio graphviz hiddenlayer humanize icecream IPython ipywidgets livelossplot loguru logzero
    matplotlib mlflow mlxtend.plotting mpl_toolkits neptune plotly plotnine prettytable progress progressbar pydot
    pydotplus pylab.plot pyprind rich scienceplots seaborn sentry_sdk streamlit structlog swanlab tabulate tensorboard
    tensorboard_logger tensorboardX termcolor terminaltables texttable torchinfo torchsummary torchviz tqdm trackio
    visdom visualdl wandb watermark
"""
_MEASURING = "fvcore.nn GPUtil gpustat line_profiler memory_profiler nvtx psutil ptflops pynvml setproctitle thop"
_SETTINGS = """
    addict anyconfig argcomplete attr attrdict attrs box cattrs configargparse dacite dataclasses_json docopt dotenv
    dotmap draccus easydict gin json5 jsonargparse jsonschema ml_collections munch omegaconf pydantic pyhocon pyrallis
    pyrootutils rootutils ruamel simple_parsing tap toml tomli tomli_w tomllib yacs yaml
"""
_STORAGE = """
    academictorrents aiohttp av azure blobfile blosc2 boto3 botocore bs4 cloudpickle cPickle decord dill fastparquet
    filelock fsspec gcsfs gdown git google.cloud google.colab google.protobuf h5py httpx huggingface_hub imageio
    jsonlines kaggle lmdb lxml lz4 moviepy msgpack netCDF4 nibabel nrrd onnx openpyxl orjson pyarrow pydicom requests
    s3fs safetensors simplejson smart_open soundfile tables tifffile ujson urllib3 wget xmltodict zarr zstandard
"""
_PLUMBING = """
    __future__ beartype cachetools dateutil debugpy decorator deprecated distutils docker fastapi flask flask_cors
    future importlib_metadata importlib_resources ipdb jaxtyping jinja2 lightning_utilities mock natsort overrides
    packaging parameterized past pkg_resources platformdirs pudb pytest pytz setuptools six sphinx tenacity tornado
    typeguard typing_extensions uvicorn wrapt
"""
_WITHOUT_DRAWS = """
    chex cv2 editdistance einops ftfy jieba Levenshtein nltk.corpus nltk.download nltk.stem nltk.tokenize nltk.translate
    nltk.word_tokenize opt_einsum optax orbax PIL pycocotools regex rouge rouge_score sacremoses sentencepiece seqeval
    shapely skimage.color skimage.io skimage.measure.find_contours skimage.measure.label skimage.metrics
    skimage.morphology skimage.transform tiktoken unidecode
"""
_INERT = frozenset(f"{_REPORTING} {_MEASURING} {_SETTINGS} {_STORAGE} {_PLUMBING} {_WITHOUT_DRAWS}".split())


@cache
def is_inert(name: str) -> bool:
    """Whether a qualified name is in a library that neither draws nor seeds, though it has no table."""
    return name in _INERT or ("." in name and is_inert(name.rpartition(".")[0]))
