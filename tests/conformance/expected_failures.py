"""The node tests that don't pass, each with its reason. This list may only shrink."""

RELEASE, TOTAL = "1.24", 2228

# What the tw.Error must say, the reason, and the tests.
REFUSED = [
    ("STRING", "Text is out of scope.", "equal_string equal_string_broadcast"),
    (
        "not supported, in these nodes:\n  (String|RegexFullMatch|TfIdfVectorizer)",
        "Text is out of scope.",
        """
        regex_full_match_basic regex_full_match_email_domain regex_full_match_empty string_concat
        string_concat_broadcasting string_concat_empty_string string_concat_utf8 string_concat_zero_dimensional
        string_split_basic string_split_consecutive_delimiters string_split_empty_string_delimiter
        string_split_empty_tensor string_split_maxsplit string_split_no_delimiter
        strnormalizer_export_monday_casesensintive_lower strnormalizer_export_monday_casesensintive_nochangecase
        strnormalizer_export_monday_casesensintive_upper strnormalizer_export_monday_empty_output
        strnormalizer_export_monday_insensintive_upper_twodim strnormalizer_nostopwords_nochangecase
        tfidfvectorizer_tf_batch_onlybigrams_skip0 tfidfvectorizer_tf_batch_onlybigrams_skip5
        tfidfvectorizer_tf_batch_uniandbigrams_skip5 tfidfvectorizer_tf_only_bigrams_skip0
        tfidfvectorizer_tf_onlybigrams_levelempty tfidfvectorizer_tf_onlybigrams_skip5
        tfidfvectorizer_tf_uniandbigrams_skip5
        """,
    ),
    (
        "not supported, in these nodes:\n  ImageDecoder",
        "Reading image files is no work for a tensor compiler.",
        """
        image_decoder_decode_bmp_rgb image_decoder_decode_jpeg2k_rgb image_decoder_decode_jpeg_bgr
        image_decoder_decode_jpeg_grayscale image_decoder_decode_jpeg_rgb image_decoder_decode_png_rgb
        image_decoder_decode_pnm_rgb image_decoder_decode_tiff_rgb image_decoder_decode_webp_rgb
        """,
    ),
    (
        "not supported, in these nodes:\n  ai.onnx.ml",
        "Classical machine learning is out of scope.",
        """
        ai_onnx_ml_array_feature_extractor ai_onnx_ml_binarizer ai_onnx_ml_label_encoder_string_int
        ai_onnx_ml_label_encoder_string_int_no_default ai_onnx_ml_label_encoder_tensor_mapping
        ai_onnx_ml_label_encoder_tensor_value_only_mapping ai_onnx_ml_tree_ensemble_set_membership
        ai_onnx_ml_tree_ensemble_single_tree
        """,
    ),
    (
        "not supported, in these nodes:\n  ai.onnx.preview.training",
        "Training is out of scope.",
        "adagrad adagrad_multiple adam adam_multiple momentum momentum_multiple nesterov_momentum",
    ),
]

# These run, but expect the very draws of NumPy's generator, which the standard leaves open.
DRAWN = """
    bernoulli bernoulli_double bernoulli_double_expanded bernoulli_expanded
    training_dropout training_dropout_default training_dropout_default_mask training_dropout_mask
"""

# These run, and miss the standard's values by more than its tolerance. The atol that they keep, the reason, the tests.
DIFFERENT = [
    (1, "The standard leaves the draws open, even with a seed.", "bernoulli_seed bernoulli_seed_expanded"),
    (
        2e-7,
        "Where the exact result is zero, we give zero and the test expects NumPy's rounding error of 1.9e-7.",
        "dft_inverse dft_inverse_opset19",
    ),
    (
        0.07,
        "The test counts the part of a window that overhangs the padding. onnx 1.23, ONNX Runtime and we don't.",
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    ),
]
