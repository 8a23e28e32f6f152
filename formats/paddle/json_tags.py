"""The tags and codes of Paddle's JSON."""

NEWEST_VERSION = 4
DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op", "4": "pd_dist"}
DTYPE_TAGS = {
    "bool": "0.t_bool",
    "uint8": "0.t_ui8",
    "int8": "0.t_i8",
    "int16": "0.t_i16",
    "int32": "0.t_i32",
    "int64": "0.t_i64",
    "float16": "0.t_f16",
    "bfloat16": "0.t_bf16",
    "float32": "0.t_f32",
    "float64": "0.t_f64",
    "complex64": "0.t_c64",
    "complex128": "0.t_c128",
}
ATTRIBUTE_TAGS = {
    "bool": "0.a_bool",
    "i32": "0.a_i32",
    "i64": "0.a_i64",
    "f32": "0.a_f32",
    "f64": "0.a_f64",
    "str": "0.a_str",
    "int_array": "1.a_intarray",
    "dtype": "1.a_dtype",
    "place": "1.a_place",
}
PLACES = {0: "undefined", 1: "cpu", 2: "gpu", 3: "gpu_pinned", 4: "xpu", 5: "xpu_pinned", 7: "ipu", 9: "custom"}
NOT_FINITE = {"INF": float("inf"), "-INF": float("-inf"), "NaN": float("nan")}
# A parameter's flags are stored by position.
PARAMETER_FLAGS = ("is_distributed", "is_parameter", "need_clip")
RESULT_FLAGS = ("persistable", "stop_gradient", "trainable")
