"""What Transformers 5.27.1 does not declare about its models.

Made by ``python -m tests.architectures --write-tables``. Do not edit.
"""

#: Model types in which packed documents are not as if alone.
CANNOT_PACK = """
aimv2_text_model bart bigbird_pegasus blenderbot blenderbot-small csm_depth_decoder_model
deepseek_v4 dia_encoder diffusion_gemma kosmos-2.5 kosmos_2_5_text_model kosmos_2_text_model longt5
m2m_100 marian mbart mobilebert nllb-moe pegasus pegasus_x plbart pp_formulanet_text seamless_m4t
seamless_m4t_v2 t5gemma2
""".split()  # noqa: SIM905

#: The keywords that some attention function of the library reads.
KEYWORDS = """
attention_mask attn_implementation batch_idx block_table cu_seq_lens_k cu_seq_lens_q deterministic
dropout head_idx is_causal k_cache kernel_options key key_states kv_idx max_length_k max_length_q
module output_attentions position_bias position_ids q_idx query query_length query_states s_aux
scaling score sinks sliding_window softcap softmax_scale target_dtype use_top_left_mask v_cache
value value_states
""".split()  # noqa: SIM905

#: Layers that call themselves causal, and that their model runs with no mask.
NOT_CAUSAL = """
BltSelfAttention BridgeTowerSelfAttention
""".split()  # noqa: SIM905

#: Layers that bypass the AttentionInterface, though their model's flag is set.
OWN_ATTENTION = """
ClapAudioAttention ClapAudioSelfAttention Gemma3nAudioAttention Gemma3nAudioConformerAttention
Gemma4AudioAttention PPFormulaNetVisionAttention PatchTSMixerGatedAttention
""".split()  # noqa: SIM905
