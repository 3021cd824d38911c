data:
  train_data:
  - /PLACEHOLDER/data/train.parquet
  val_data:
  - /PLACEHOLDER/data/validation.parquet
  dataloader:
    num_workers: 0
    persistent_workers: false
trainer:
  placement:
    colocate_all: false
    colocate_policy_ref: true
    policy_num_nodes: 1
    policy_num_gpus_per_node: 1
    critic_num_nodes: 1
    critic_num_gpus_per_node: 1
    ref_num_nodes: 1
    ref_num_gpus_per_node: 1
  use_expandable_segments: true
  sequence_parallel_backend: ulysses
  strategy: fsdp
  policy:
    model:
      path: /PLACEHOLDER/model
      lora:
        rank: 0
        alpha: 16
        dropout: 0.0
        lora_sync_path: /PLACEHOLDER/run/exports/sampler_adapter
        sync_mode: disk
        target_modules: all-linear
        exclude_modules: null
        init_method: kaiming
        share_expert_adapters: true
        max_loras: 1
        max_cpu_loras: null
      fake_int4_qat:
        enabled: false
        group_size: 32
        symmetric: true
        scale_divisor: 7.5
        q_min: -8.0
        bf16_base_path: null
    optimizer_config:
      lr: 0.01
      adam_betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      max_grad_norm: 1.0
      offload_after_step: true
      num_warmup_steps: 0
      scheduler: constant_with_warmup
    fsdp_config:
      cpu_offload: false
      reshard_after_forward: true
      fsdp_size: -1
      mixed_precision: null
      wrap_policy: {}
    sequence_parallel_size: 1
    use_torch_compile: false
    record_memory: false
    torch_profiler_config:
      enable: false
      ranks:
      - 0
      save_path: null
      skip_first: 10
      wait: 0
      warmup: 1
      active: 1
      repeat: 1
      activities:
      - cpu
      - cuda
      record_shapes: true
      profile_memory: false
      with_stack: true
      with_flops: false
      with_modules: false
      use_gzip: false
      export_type: chrome_trace
    megatron_config:
      tensor_model_parallel_size: 1
      pipeline_model_parallel_size: 1
      context_parallel_size: 1
      expert_model_parallel_size: 1
      expert_tensor_parallel_size: null
      moe_token_dispatcher_type: alltoall
      moe_router_load_balancing_type: none
      moe_aux_loss_coeff: 0.0
      moe_grouped_gemm: true
      moe_router_score_function: null
      moe_router_enable_expert_bias: null
      moe_enable_routing_replay: false
      moe_per_layer_logging: false
      moe_router_dtype: fp32
      ddp_config:
        grad_reduce_in_fp32: true
        overlap_grad_reduce: false
        overlap_param_gather: false
        fp8_param_gather: false
        average_in_collective: true
      hf_export_config:
        distributed_save: false
        save_every_n_ranks: 1
      lora_config:
        lora_type: lora
        merge_lora: true
        experts_shared_outer_loras: false
        normalize_moe_lora: false
      optimizer_config_kwargs:
        overlap_cpu_optimizer_d2h_h2d: false
        use_precision_aware_optimizer: false
        optimizer_cpu_offload: false
        optimizer_offload_fraction: 0.0
      fp8: null
      fp8_recipe: null
      fp8_param: null
      fp8_amax_compute_algo: null
      transformer_config_kwargs:
        recompute_granularity: full
        recompute_modules:
        - core_attn
        recompute_method: uniform
        recompute_num_layers: 1
        gradient_accumulation_fusion: false
      empty_cuda_cache: true
      model_config_kwargs: {}
      dist_ckpt_optim_fully_reshardable: false
      freeze_moe_router: false
      freeze_dsa_indexer: false
      mtp_num_layers: 0
      mtp_loss_weight: 0.1
      mtp_loss_chunk_size: 1024
      mtp_loss_topk: null
      async_dist_ckpt_save: false
      async_save_prestage_to_cpu: false
    model_config_kwargs: {}
    language_model_only: false
    inference_only_init: false
  ref:
    model:
      path: /PLACEHOLDER/model
      lora:
        rank: 0
        alpha: 16
        dropout: 0.0
        lora_sync_path: /tmp/skyrl_lora_sync
        sync_mode: disk
        target_modules: all-linear
        exclude_modules: null
        init_method: kaiming
        share_expert_adapters: true
        max_loras: 1
        max_cpu_loras: null
      fake_int4_qat:
        enabled: false
        group_size: 32
        symmetric: true
        scale_divisor: 7.5
        q_min: -8.0
        bf16_base_path: null
    sequence_parallel_size: 1
    fsdp_config:
      cpu_offload: false
      reshard_after_forward: true
      fsdp_size: -1
      mixed_precision: null
      wrap_policy: {}
    megatron_config:
      tensor_model_parallel_size: 1
      pipeline_model_parallel_size: 1
      context_parallel_size: 1
      expert_model_parallel_size: 1
      expert_tensor_parallel_size: null
      moe_token_dispatcher_type: alltoall
      moe_router_load_balancing_type: none
      moe_aux_loss_coeff: 0.0
      moe_grouped_gemm: true
      moe_router_score_function: null
      moe_router_enable_expert_bias: null
      moe_enable_routing_replay: false
      moe_per_layer_logging: false
      moe_router_dtype: fp32
      ddp_config:
        grad_reduce_in_fp32: true
        overlap_grad_reduce: false
        overlap_param_gather: false
        fp8_param_gather: false
        average_in_collective: true
      hf_export_config:
        distributed_save: false
        save_every_n_ranks: 1
      lora_config:
        lora_type: lora
        merge_lora: true
        experts_shared_outer_loras: false
        normalize_moe_lora: false
      optimizer_config_kwargs:
        overlap_cpu_optimizer_d2h_h2d: false
        use_precision_aware_optimizer: false
        optimizer_cpu_offload: false
        optimizer_offload_fraction: 0.0
      fp8: null
      fp8_recipe: null
      fp8_param: null
      fp8_amax_compute_algo: null
      transformer_config_kwargs:
        recompute_granularity: full
        recompute_modules:
        - core_attn
        recompute_method: uniform
        recompute_num_layers: 1
        gradient_accumulation_fusion: false
      empty_cuda_cache: true
      model_config_kwargs: {}
      dist_ckpt_optim_fully_reshardable: false
      freeze_moe_router: false
      freeze_dsa_indexer: false
      mtp_num_layers: null
      mtp_loss_weight: 0.1
      mtp_loss_chunk_size: 1024
      mtp_loss_topk: null
      async_dist_ckpt_save: false
      async_save_prestage_to_cpu: false
    model_config_kwargs: {}
    language_model_only: false
  critic:
    model:
      path: null
      lora:
        rank: 0
        alpha: 16
        dropout: 0.0
        lora_sync_path: /tmp/skyrl_lora_sync
        sync_mode: disk
        target_modules: all-linear
        exclude_modules: null
        init_method: kaiming
        share_expert_adapters: true
        max_loras: 1
        max_cpu_loras: null
      fake_int4_qat:
        enabled: false
        group_size: 32
        symmetric: true
        scale_divisor: 7.5
        q_min: -8.0
        bf16_base_path: null
    optimizer_config:
      lr: 5.0e-06
      adam_betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      max_grad_norm: 1.0
      offload_after_step: true
      num_warmup_steps: 0
      scheduler: constant_with_warmup
    fsdp_config:
      cpu_offload: false
      reshard_after_forward: true
      fsdp_size: -1
      mixed_precision: null
      wrap_policy: {}
    sequence_parallel_size: 1
    model_config_kwargs: {}
  algorithm:
    advantage_estimator: grpo
    kl_ctrl:
      type: fixed
      kl_target: 0.1
      horizon: 10000
    kl_estimator_type: k3
    use_kl_in_reward: false
    use_kl_loss: false
    kl_loss_coef: 0.001
    use_entropy_loss: false
    entropy_loss_coef: 0.01
    temperature: 1.0
    advantage_batch_normalize: false
    value_head_prefix: value_head
    policy_loss_type: regular
    loss_reduction: token_mean
    grpo_norm_by_std: true
    zero_variance_filter: false
    zero_variance_filter_tol: 1.0e-06
    lambd: 1.0
    gamma: 1.0
    eps_clip_low: 0.2
    eps_clip_high: 0.2
    clip_ratio_c: 3.0
    tis_imp_ratio_cap: -1.0
    use_tis: false
    off_policy_correction:
      tis_ratio_type: null
      token_tis_ratio_clip_high: 2.0
      sequence_tis_ratio_clip_high: 5.0
      sequence_mask_metric: null
      geo_mask_high: 1.01
      geo_mask_low: 0.99
      product_mask_high: 2.0
      product_mask_low: 0.5
      outlier_token_is_threshold_low: null
      outlier_token_is_threshold_high: null
      token_mask_is_threshold_low: null
      token_mask_is_threshold_high: null
    enable_sample_support_replay: false
    sapo:
      tau_pos: 1.0
      tau_neg: 1.05
    value_clip: 0.2
    dynamic_sampling:
      type: null
      max_sample_batches: 30
      min_replace_ratio: 0.3
    clip_cov:
      clip_ratio: 0.0002
      clip_cov_lb: 1.0
      clip_cov_ub: 5.0
    kl_cov:
      kl_cov_frac: 0.2
      ppo_kl_coef: 1.0
    cispo:
      cispo_eps_clip_low: 1.0
      cispo_eps_clip_high: 4.0
      cispo_anchor: old
    dppo:
      dppo_type: binary_tv
      delta_low: 0.2
      delta_high: 0.2
    max_seq_len: null
  mtp:
    enabled: false
    num_speculative_tokens: 1
    loss_weight: 0.1
  fully_async:
    enabled: false
    max_staleness_steps: 4
    num_parallel_generation_workers: 768
    sample_full_batch: false
    clear_kv_cache_on_weight_sync: false
    simulate_training: false
    simulate_training_step_seconds: 30.0
    simulate_weight_sync_seconds: 0.0
  gradient_checkpointing: true
  gradient_checkpointing_use_reentrant: false
  seed: 42
  resume_mode: none
  resume_path: null
  log_path: /PLACEHOLDER/run/logs
  ckpt_path: /PLACEHOLDER/run/checkpoints
  max_ckpts_to_keep: 2
  ckpt_interval: 10
  hf_save_interval: -1
  export_path: /PLACEHOLDER/run/exports
  bf16: true
  epochs: 1
  max_training_steps: 2
  update_epochs_per_batch: 1
  train_batch_size: 4
  policy_mini_batch_size: 4
  critic_mini_batch_size: 4
  micro_train_batch_size_per_gpu: 1
  micro_forward_batch_size_per_gpu: 1
  max_tokens_per_microbatch: -1
  recompute_old_logprobs_per_minibatch: true
  update_ref_every_epoch: false
  remove_microbatch_padding: true
  eval_batch_size: 1024
  eval_before_train: true
  eval_interval: 25
  max_prompt_length: 8192
  flash_attn: true
  disable_fast_tokenizer: false
  project_name: verifiers
  run_name: run
  logger: console
  enable_ray_gpu_monitor: false
  tags: null
  dump_data_batch: false
  dump_eval_results: false
  print_example_interval: -1
  num_logger_eval_samples: -1
  num_logger_train_samples: -1
  log_example_interval: -1
  logprobs_chunk_size: 1024
  vocab_entropy_chunk_size: 0
  vocab_entropy_chunk_memory_mb: 512
  fused_lm_head_logprob: false
  fused_lm_head_logprob_backend: torch
generator:
  inference_engine:
    model_dtype: bfloat16
    fp8_weight_sync_mode: null
    run_engines_locally: true
    num_engines: 1
    backend: vllm
    weight_sync_backend: nccl
    weight_transfer_threshold_cuda_ipc_GB: 1.0
    delta_weight_sync: null
    tensor_parallel_size: 1
    pipeline_parallel_size: 1
    expert_parallel_size: 1
    data_parallel_size: 1
    vllm_v1_disable_multiproc: true
    enable_prefix_caching: true
    enable_chunked_prefill: true
    enable_return_routed_experts: false
    enable_return_sample_support_set: false
    max_num_batched_tokens: 8192
    enforce_eager: false
    fully_sharded_loras: false
    enable_ray_prometheus_stats: false
    gpu_memory_utilization: 0.8
    offload_kv_for_weight_sync: false
    use_expandable_segments: false
    max_num_seqs: 1024
    served_model_name: null
    distributed_executor_backend: ray
    language_model_only: false
    engine_init_kwargs: {}
    speculative_config: null
    external_proxy_url: null
    external_server_urls: null
    enable_pd: false
    num_prefill: 0
    prefill_init_kwargs: {}
    decode_init_kwargs: {}
    router_init_kwargs: {}
  n_samples_per_prompt: 3
  batched: false
  max_turns: 1
  max_input_length: 8192
  chat_template:
    source: name
    name_or_path: null
  chat_template_kwargs: {}
  sampling_params:
    max_generate_length: 4
    repetition_penalty: 1.0
    temperature: 1.0
    top_p: 1.0
    min_p: 0.0
    top_k: -1
    logprobs: 1
    stop: null
    additional_kwargs: null
  use_conversation_multi_turn: true
  append_eos_token_after_stop_str_in_multi_turn: true
  eval_sampling_params:
    max_generate_length: 4
    repetition_penalty: 1.0
    temperature: 0.0
    top_p: 1.0
    min_p: 0.0
    top_k: -1
    logprobs: 1
    stop: null
    additional_kwargs: null
  eval_n_samples_per_prompt: 1
  zero_reward_on_non_stop: false
  use_cache_salt: true
  apply_overlong_filtering: false
  step_wise_trajectories: false
  vision_language_generator: false
  merge_stepwise_output: false
environment:
  env_class: environment
  skyrl_gym:
    max_env_workers: 32
    text2sql:
      db_path: /home/ray/default/sql_data
    llm_as_a_judge:
      model: gpt-4o-mini
      base_url: null
    search:
      log_requests: false
      search_url: http://127.0.0.1:8000/retrieve
      topk: 3
      timeout: 30
backend: local
run_dir: /PLACEHOLDER/run
env:
  id: /PLACEHOLDER/environment
  args:
    github_token: made-up-for-tests-4821
  data_dir: /PLACEHOLDER/data
  mix: []
  validation: []
rollout:
  max_turns: null
  max_episode_tokens: null
  append_only: true
  allow_code_execution: false
  num_workers: null
  max_concurrent: 256
  env_timeout: 600.0
  engine_timeout: 3600.0
  max_retries: 2
  max_worker_memory_gb: null
  max_failed_share: 0.5
  failure_patience: 3
algo:
  name: none
  anchor: old
  dual_clip_loss: false
  tis_lower_bound: 0.0
  tis_upper_bound: 1.0
  topr_positive_weight: 1.0
  topr_negative_weight: 1.0
  cispo_use_unified_mask: false
  kimi15_tau: 0.1
advantage:
  whiten: null
  turn_rewards: true
  normalization: identity
  grouping: task
filter:
  name: none
  ratio: 1.0
  top_p: 0.9
  mode: linear
  include_zero: true
curriculum:
  name: plr
  score: learnability
  success_threshold: 0.5
  buffer_size: null
  scout_size: null
  refresh_interval: 16
  buffer_ratio: 0.5
  replay_prob: 0.5
  minimum_fill_ratio: 0.25
  staleness: 0.3
  temperature: 1.0
  train_on_new: true
  num_edits: 2
collapse:
  patience: 10
  stop: false
system:
  CUDA_VISIBLE_DEVICES: null
local:
  device: auto
  pack_tokens: 1024
  cache_tokens: 32768
warm_start:
  steps: 0
  batch_size: 32
  lr: 0.0001
  max_turns: null
scratch:
  num_layers: 4
  hidden_size: 64
  num_heads: 4
gpu:
  worker_nodes: trainer
  forward_variables: []
  autoscale: false
  scripted_rollout: true
