#mesh = #dist.mesh<[dp = 1]>
#f32_1_R = #dist.layout<1xf32, #mesh, [replicate]>
#f32_4x4_R = #dist.layout<4x4xf32, #mesh, [replicate]>
#bf16_4x4_R = #dist.layout<4x4xbf16, #mesh, [replicate]>
#f32_4x4_P = #dist.layout<4x4xf32, #mesh, [partial(sum)]>
#f32_2x4x2x4_S0 = #dist.layout<2x4x2x4xf32, #mesh, [shard(0)]>
#f32_Pavg = #dist.layout<f32, #mesh, [partial(avg)]>
!list0 = !pir.list<[tensor<2x4x2x4xf32>, tensor<2x4x2x4xf32>]>
!list1 = !pir.list<[tensor<2x4x2x4xf32>, tensor<2x4x2x4xf32>, tensor<2x4x2x4xf32>, tensor<2x4x2x4xf32>]>
!list2 = !pir.list<[tensor<1xf32>, tensor<1xf32>, tensor<1xf32>, tensor<1xf32>, tensor<1xf32>, tensor<1xf32>]>

pir.program() {avg = true, jobs = ["forward:0", "backward:0", "forward:1", "backward:1", "optimizer:0"], ranks = #dist.ranks<[0]>} ({
  pir.startup() ({
    %0 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
    %1 = pd_op.gaussian(%0) {dtype = "float32", rng_id = 0, std = 0.5} : tensor<4x4xf32>
    %2 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
    %3 = pd_op.gaussian(%2) {dtype = "float32", rng_id = 1, std = 0.5} : tensor<4x4xf32>
    %4 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
    %5 = pd_op.gaussian(%4) {dtype = "float32", rng_id = 2, std = 0.5} : tensor<4x4xf32>
    %6 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
    %7 = pd_op.gaussian(%6) {dtype = "float32", rng_id = 3, std = 0.5} : tensor<4x4xf32>
    %8 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
    %9 = pd_op.gaussian(%8) {dtype = "float32", rng_id = 4, std = 0.5} : tensor<4x4xf32>
    %10 = pd_op.full_int_array() {value = [4, 4]} : tensor<2xi64>
    %11 = pd_op.gaussian(%10) {dtype = "float32", rng_id = 5, std = 0.5} : tensor<4x4xf32>
    %12 = pd_op.full() {value = 0.01} : tensor<1xf32>
    pir.shadow_output(%12) {layout = #f32_1_R, output_name = "learning_rate_0"}
    %13 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%13) {layout = #f32_4x4_R, output_name = "layers.0.q_moment1_0"}
    %14 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%14) {layout = #f32_4x4_R, output_name = "layers.0.q_moment2_0"}
    %15 = pd_op.full() {value = 0.9} : tensor<1xf32>
    pir.shadow_output(%15) {layout = #f32_1_R, output_name = "layers.0.q_beta1_pow_acc_0"}
    %16 = pd_op.full() {value = 0.999} : tensor<1xf32>
    pir.shadow_output(%16) {layout = #f32_1_R, output_name = "layers.0.q_beta2_pow_acc_0"}
    %17 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%17) {layout = #f32_4x4_R, output_name = "layers.0.k_moment1_0"}
    %18 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%18) {layout = #f32_4x4_R, output_name = "layers.0.k_moment2_0"}
    %19 = pd_op.full() {value = 0.9} : tensor<1xf32>
    pir.shadow_output(%19) {layout = #f32_1_R, output_name = "layers.0.k_beta1_pow_acc_0"}
    %20 = pd_op.full() {value = 0.999} : tensor<1xf32>
    pir.shadow_output(%20) {layout = #f32_1_R, output_name = "layers.0.k_beta2_pow_acc_0"}
    %21 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%21) {layout = #f32_4x4_R, output_name = "layers.0.v_moment1_0"}
    %22 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%22) {layout = #f32_4x4_R, output_name = "layers.0.v_moment2_0"}
    %23 = pd_op.full() {value = 0.9} : tensor<1xf32>
    pir.shadow_output(%23) {layout = #f32_1_R, output_name = "layers.0.v_beta1_pow_acc_0"}
    %24 = pd_op.full() {value = 0.999} : tensor<1xf32>
    pir.shadow_output(%24) {layout = #f32_1_R, output_name = "layers.0.v_beta2_pow_acc_0"}
    %25 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%25) {layout = #f32_4x4_R, output_name = "layers.1.q_moment1_0"}
    %26 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%26) {layout = #f32_4x4_R, output_name = "layers.1.q_moment2_0"}
    %27 = pd_op.full() {value = 0.9} : tensor<1xf32>
    pir.shadow_output(%27) {layout = #f32_1_R, output_name = "layers.1.q_beta1_pow_acc_0"}
    %28 = pd_op.full() {value = 0.999} : tensor<1xf32>
    pir.shadow_output(%28) {layout = #f32_1_R, output_name = "layers.1.q_beta2_pow_acc_0"}
    %29 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%29) {layout = #f32_4x4_R, output_name = "layers.1.k_moment1_0"}
    %30 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%30) {layout = #f32_4x4_R, output_name = "layers.1.k_moment2_0"}
    %31 = pd_op.full() {value = 0.9} : tensor<1xf32>
    pir.shadow_output(%31) {layout = #f32_1_R, output_name = "layers.1.k_beta1_pow_acc_0"}
    %32 = pd_op.full() {value = 0.999} : tensor<1xf32>
    pir.shadow_output(%32) {layout = #f32_1_R, output_name = "layers.1.k_beta2_pow_acc_0"}
    %33 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%33) {layout = #f32_4x4_R, output_name = "layers.1.v_moment1_0"}
    %34 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%34) {layout = #f32_4x4_R, output_name = "layers.1.v_moment2_0"}
    %35 = pd_op.full() {value = 0.9} : tensor<1xf32>
    pir.shadow_output(%35) {layout = #f32_1_R, output_name = "layers.1.v_beta1_pow_acc_0"}
    %36 = pd_op.full() {value = 0.999} : tensor<1xf32>
    pir.shadow_output(%36) {layout = #f32_1_R, output_name = "layers.1.v_beta2_pow_acc_0"}
    %37 = pd_op.cast(%1) {dtype = "bfloat16"} : tensor<4x4xbf16>
    pir.set_parameter(%37) {layout = #bf16_4x4_R, parameter_name = "layers.0.q"}
    %38 = pd_op.cast(%37) {dtype = "float32"} : tensor<4x4xf32>
    pir.shadow_output(%38) {layout = #f32_4x4_R, output_name = "layers.0.q_fp32_master_0"}
    %39 = pd_op.cast(%3) {dtype = "bfloat16"} : tensor<4x4xbf16>
    pir.set_parameter(%39) {layout = #bf16_4x4_R, parameter_name = "layers.0.k"}
    %40 = pd_op.cast(%39) {dtype = "float32"} : tensor<4x4xf32>
    pir.shadow_output(%40) {layout = #f32_4x4_R, output_name = "layers.0.k_fp32_master_0"}
    %41 = pd_op.cast(%5) {dtype = "bfloat16"} : tensor<4x4xbf16>
    pir.set_parameter(%41) {layout = #bf16_4x4_R, parameter_name = "layers.0.v"}
    %42 = pd_op.cast(%41) {dtype = "float32"} : tensor<4x4xf32>
    pir.shadow_output(%42) {layout = #f32_4x4_R, output_name = "layers.0.v_fp32_master_0"}
    %43 = pd_op.cast(%7) {dtype = "bfloat16"} : tensor<4x4xbf16>
    pir.set_parameter(%43) {layout = #bf16_4x4_R, parameter_name = "layers.1.q"}
    %44 = pd_op.cast(%43) {dtype = "float32"} : tensor<4x4xf32>
    pir.shadow_output(%44) {layout = #f32_4x4_R, output_name = "layers.1.q_fp32_master_0"}
    %45 = pd_op.cast(%9) {dtype = "bfloat16"} : tensor<4x4xbf16>
    pir.set_parameter(%45) {layout = #bf16_4x4_R, parameter_name = "layers.1.k"}
    %46 = pd_op.cast(%45) {dtype = "float32"} : tensor<4x4xf32>
    pir.shadow_output(%46) {layout = #f32_4x4_R, output_name = "layers.1.k_fp32_master_0"}
    %47 = pd_op.cast(%11) {dtype = "bfloat16"} : tensor<4x4xbf16>
    pir.set_parameter(%47) {layout = #bf16_4x4_R, parameter_name = "layers.1.v"}
    %48 = pd_op.cast(%47) {dtype = "float32"} : tensor<4x4xf32>
    pir.shadow_output(%48) {layout = #f32_4x4_R, output_name = "layers.1.v_fp32_master_0"}
    %49 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%49) {layout = #f32_4x4_P, output_name = "layers.0.q@GRAD@MERGE"}
    %50 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%50) {layout = #f32_4x4_P, output_name = "layers.0.k@GRAD@MERGE"}
    %51 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%51) {layout = #f32_4x4_P, output_name = "layers.0.v@GRAD@MERGE"}
    %52 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%52) {layout = #f32_4x4_P, output_name = "layers.1.q@GRAD@MERGE"}
    %53 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%53) {layout = #f32_4x4_P, output_name = "layers.1.k@GRAD@MERGE"}
    %54 = pd_op.full() {value = 0.0} : tensor<4x4xf32>
    pir.shadow_output(%54) {layout = #f32_4x4_P, output_name = "layers.1.v@GRAD@MERGE"}
  })
  %0 = pir.null() {job = "forward"} : none
  %layers.0.q_GRAD_MERGE = pd_op.data() {job = "forward", layout = #f32_4x4_P, name = "layers.0.q@GRAD@MERGE", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.k_GRAD_MERGE = pd_op.data() {job = "forward", layout = #f32_4x4_P, name = "layers.0.k@GRAD@MERGE", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.v_GRAD_MERGE = pd_op.data() {job = "forward", layout = #f32_4x4_P, name = "layers.0.v@GRAD@MERGE", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.q_GRAD_MERGE = pd_op.data() {job = "forward", layout = #f32_4x4_P, name = "layers.1.q@GRAD@MERGE", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.k_GRAD_MERGE = pd_op.data() {job = "forward", layout = #f32_4x4_P, name = "layers.1.k@GRAD@MERGE", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.v_GRAD_MERGE = pd_op.data() {job = "forward", layout = #f32_4x4_P, name = "layers.1.v@GRAD@MERGE", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.q_fp32_master_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.q_fp32_master_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.k_fp32_master_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.k_fp32_master_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.v_fp32_master_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.v_fp32_master_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.q_fp32_master_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.q_fp32_master_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.k_fp32_master_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.k_fp32_master_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.v_fp32_master_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.v_fp32_master_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %learning_rate_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "learning_rate_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.0.q_moment1_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.q_moment1_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.q_moment2_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.q_moment2_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.q_beta1_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.0.q_beta1_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.0.q_beta2_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.0.q_beta2_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.0.k_moment1_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.k_moment1_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.k_moment2_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.k_moment2_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.k_beta1_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.0.k_beta1_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.0.k_beta2_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.0.k_beta2_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.0.v_moment1_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.v_moment1_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.v_moment2_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.0.v_moment2_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.0.v_beta1_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.0.v_beta1_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.0.v_beta2_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.0.v_beta2_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.1.q_moment1_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.q_moment1_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.q_moment2_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.q_moment2_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.q_beta1_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.1.q_beta1_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.1.q_beta2_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.1.q_beta2_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.1.k_moment1_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.k_moment1_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.k_moment2_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.k_moment2_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.k_beta1_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.1.k_beta1_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.1.k_beta2_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.1.k_beta2_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.1.v_moment1_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.v_moment1_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.v_moment2_0 = pd_op.data() {job = "forward", layout = #f32_4x4_R, name = "layers.1.v_moment2_0", op_role = "forward", persistable = [true]} : tensor<4x4xf32>
  %layers.1.v_beta1_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.1.v_beta1_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %layers.1.v_beta2_pow_acc_0 = pd_op.data() {job = "forward", layout = #f32_1_R, name = "layers.1.v_beta2_pow_acc_0", op_role = "forward", persistable = [true]} : tensor<1xf32>
  %x = pd_op.data() {job = "forward", layout = #f32_2x4x2x4_S0, name = "x", op_role = "forward"} : tensor<2x4x2x4xf32>
  %layers.0.q = pir.parameter() {job = "forward", layout = #bf16_4x4_R, op_role = "forward", parameter_name = "layers.0.q", struct_name = "/layer_0/"} : tensor<4x4xbf16>
  %1 = pd_op.cast(%x) {dtype = "bfloat16", job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xbf16>
  %2 = pd_op.matmul(%1, %layers.0.q) {job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xbf16>
  %layers.0.k = pir.parameter() {job = "forward", layout = #bf16_4x4_R, op_role = "forward", parameter_name = "layers.0.k", struct_name = "/layer_0/"} : tensor<4x4xbf16>
  %3 = pd_op.matmul(%1, %layers.0.k) {job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xbf16>
  %layers.0.v = pir.parameter() {job = "forward", layout = #bf16_4x4_R, op_role = "forward", parameter_name = "layers.0.v", struct_name = "/layer_0/"} : tensor<4x4xbf16>
  %4 = pd_op.matmul(%1, %layers.0.v) {job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xbf16>
  %5, %6, %7, %8 = pd_op.flash_attn(%2, %3, %4, %0, %0) {causal = true, job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xbf16>, none, tensor<2x2x4xbf16>, tensor<2xi64>
  %9 = pd_op.cast(%5) {dtype = "float32", job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xf32>
  %10 = pd_op.add(%x, %9) {job = "forward", op_role = "forward", struct_name = "/layer_0/"} : tensor<2x4x2x4xf32>
  %layers.1.q = pir.parameter() {job = "forward", layout = #bf16_4x4_R, op_role = "forward", parameter_name = "layers.1.q", struct_name = "/layer_1/"} : tensor<4x4xbf16>
  %11 = pd_op.cast(%10) {dtype = "bfloat16", job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xbf16>
  %12 = pd_op.matmul(%11, %layers.1.q) {job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xbf16>
  %layers.1.k = pir.parameter() {job = "forward", layout = #bf16_4x4_R, op_role = "forward", parameter_name = "layers.1.k", struct_name = "/layer_1/"} : tensor<4x4xbf16>
  %13 = pd_op.matmul(%11, %layers.1.k) {job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xbf16>
  %layers.1.v = pir.parameter() {job = "forward", layout = #bf16_4x4_R, op_role = "forward", parameter_name = "layers.1.v", struct_name = "/layer_1/"} : tensor<4x4xbf16>
  %14 = pd_op.matmul(%11, %layers.1.v) {job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xbf16>
  %15, %16, %17, %18 = pd_op.flash_attn(%12, %13, %14, %0, %0) {causal = true, job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xbf16>, none, tensor<2x2x4xbf16>, tensor<2xi64>
  %19 = pd_op.cast(%15) {dtype = "float32", job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xf32>
  %20 = pd_op.add(%10, %19) {job = "forward", op_role = "forward", struct_name = "/layer_1/"} : tensor<2x4x2x4xf32>
  %21 = pd_op.multiply(%20, %20) {job = "forward", op_role = "forward"} : tensor<2x4x2x4xf32>
  %22 = pd_op.full_int_array() {job = "forward", op_role = "forward", value = []} : tensor<0xi64>
  %23 = pd_op.mean(%21, %22) {job = "forward", keepdim = false, op_role = "forward"} : tensor<f32>
  pir.shadow_output(%23) {job = "forward", layout = #f32_Pavg, op_role = "forward", output_name = "loss"}
  %24 = pd_op.full() {job = "backward", op_role = "backward", place = "cpu", value = 1.0} : tensor<1xf32>
  %25 = pd_op.full_like(%23, %24) {dtype = "float32", job = "backward", op_role = "backward"} : tensor<f32>
  %26 = pd_op.mean_grad(%21, %25, %22) {job = "backward", keepdim = false, op_role = "backward"} : tensor<2x4x2x4xf32>
  %27, %28 = pd_op.multiply_grad(%20, %20, %26) {job = "backward", op_role = "backward"} : tensor<2x4x2x4xf32>, tensor<2x4x2x4xf32>
  %29 = pir.combine(%27, %28) {job = "backward", op_role = "backward", struct_name = "/layer_1/"} : !list0
  %30 = pd_op.add_n(%29) {job = "backward", op_role = "backward", struct_name = "/layer_1/"} : tensor<2x4x2x4xf32>
  %31, %32 = pd_op.add_grad(%10, %19, %30) {job = "backward", op_role = "backward", struct_name = "/layer_1/"} : tensor<2x4x2x4xf32>, tensor<2x4x2x4xf32>
  %33 = pd_op.cast(%32) {dtype = "bfloat16", job = "backward", op_role = "backward", struct_name = "/layer_1/"} : tensor<2x4x2x4xbf16>
  %34, %35, %36 = pd_op.flash_attn_grad(%12, %13, %14, %15, %17, %18, %0, %33) {causal = true, dropout = 0.0, job = "backward", op_role = "backward", struct_name = "/layer_1/", window_size_left = -1, window_size_right = -1} : tensor<2x4x2x4xbf16>, tensor<2x4x2x4xbf16>, tensor<2x4x2x4xbf16>
  %37, %38 = pd_op.matmul_grad(%11, %layers.1.v, %36) {job = "backward", op_role = "backward", struct_name = "/layer_1/", transpose_x = false, transpose_y = false} : tensor<2x4x2x4xbf16>, tensor<4x4xbf16>
  %39 = pd_op.cast(%38) {dtype = "float32", job = "backward", master_grad_cast = true, op_role = "backward", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %40 = pd_op.add_(%layers.1.v_GRAD_MERGE, %39) {job = "backward", op_role = "backward", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %41, %42 = pd_op.matmul_grad(%11, %layers.1.k, %35) {job = "backward", op_role = "backward", struct_name = "/layer_1/", transpose_x = false, transpose_y = false} : tensor<2x4x2x4xbf16>, tensor<4x4xbf16>
  %43 = pd_op.cast(%42) {dtype = "float32", job = "backward", master_grad_cast = true, op_role = "backward", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %44 = pd_op.add_(%layers.1.k_GRAD_MERGE, %43) {job = "backward", op_role = "backward", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %45, %46 = pd_op.matmul_grad(%11, %layers.1.q, %34) {job = "backward", op_role = "backward", struct_name = "/layer_1/", transpose_x = false, transpose_y = false} : tensor<2x4x2x4xbf16>, tensor<4x4xbf16>
  %47 = pd_op.cast(%46) {dtype = "float32", job = "backward", master_grad_cast = true, op_role = "backward", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %48 = pd_op.add_(%layers.1.q_GRAD_MERGE, %47) {job = "backward", op_role = "backward", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %49 = pd_op.cast(%37) {dtype = "float32", job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<2x4x2x4xf32>
  %50 = pd_op.cast(%41) {dtype = "float32", job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<2x4x2x4xf32>
  %51 = pd_op.cast(%45) {dtype = "float32", job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<2x4x2x4xf32>
  %52 = pir.combine(%31, %49, %50, %51) {job = "backward", op_role = "backward", struct_name = "/layer_0/"} : !list1
  %53 = pd_op.add_n(%52) {job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<2x4x2x4xf32>
  %54, %55 = pd_op.add_grad(%x, %9, %53) {job = "backward", op_role = "backward", struct_name = "/layer_0/"} : none, tensor<2x4x2x4xf32>
  %56 = pd_op.cast(%55) {dtype = "bfloat16", job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<2x4x2x4xbf16>
  %57, %58, %59 = pd_op.flash_attn_grad(%2, %3, %4, %5, %7, %8, %0, %56) {causal = true, dropout = 0.0, job = "backward", op_role = "backward", struct_name = "/layer_0/", window_size_left = -1, window_size_right = -1} : tensor<2x4x2x4xbf16>, tensor<2x4x2x4xbf16>, tensor<2x4x2x4xbf16>
  %60, %61 = pd_op.matmul_grad(%1, %layers.0.v, %59) {job = "backward", op_role = "backward", struct_name = "/layer_0/", transpose_x = false, transpose_y = false} : none, tensor<4x4xbf16>
  %62 = pd_op.cast(%61) {dtype = "float32", job = "backward", master_grad_cast = true, op_role = "backward", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %63 = pd_op.add_(%layers.0.v_GRAD_MERGE, %62) {job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %64, %65 = pd_op.matmul_grad(%1, %layers.0.k, %58) {job = "backward", op_role = "backward", struct_name = "/layer_0/", transpose_x = false, transpose_y = false} : none, tensor<4x4xbf16>
  %66 = pd_op.cast(%65) {dtype = "float32", job = "backward", master_grad_cast = true, op_role = "backward", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %67 = pd_op.add_(%layers.0.k_GRAD_MERGE, %66) {job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %68, %69 = pd_op.matmul_grad(%1, %layers.0.q, %57) {job = "backward", op_role = "backward", struct_name = "/layer_0/", transpose_x = false, transpose_y = false} : none, tensor<4x4xbf16>
  %70 = pd_op.cast(%69) {dtype = "float32", job = "backward", master_grad_cast = true, op_role = "backward", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %71 = pd_op.add_(%layers.0.q_GRAD_MERGE, %70) {job = "backward", op_role = "backward", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %72 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.5} : tensor<1xf32>
  %73 = pd_op.scale_(%layers.0.q_GRAD_MERGE, %72) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %74 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.5} : tensor<1xf32>
  %75 = pd_op.scale_(%layers.0.k_GRAD_MERGE, %74) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %76 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.5} : tensor<1xf32>
  %77 = pd_op.scale_(%layers.0.v_GRAD_MERGE, %76) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %78 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.5} : tensor<1xf32>
  %79 = pd_op.scale_(%layers.1.q_GRAD_MERGE, %78) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %80 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.5} : tensor<1xf32>
  %81 = pd_op.scale_(%layers.1.k_GRAD_MERGE, %80) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %82 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.5} : tensor<1xf32>
  %83 = pd_op.scale_(%layers.1.v_GRAD_MERGE, %82) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %84 = pd_op.squared_l2_norm(%layers.0.q_GRAD_MERGE) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %85 = pd_op.squared_l2_norm(%layers.0.k_GRAD_MERGE) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %86 = pd_op.squared_l2_norm(%layers.0.v_GRAD_MERGE) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %87 = pd_op.squared_l2_norm(%layers.1.q_GRAD_MERGE) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<1xf32>
  %88 = pd_op.squared_l2_norm(%layers.1.k_GRAD_MERGE) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<1xf32>
  %89 = pd_op.squared_l2_norm(%layers.1.v_GRAD_MERGE) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<1xf32>
  %90 = pir.combine(%84, %85, %86, %87, %88, %89) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : !list2
  %91 = pd_op.add_n(%90) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %92 = pd_op.sqrt(%91) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %93 = pd_op.full() {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/", value = 1.0} : tensor<1xf32>
  %94 = pd_op.maximum(%92, %93) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %95 = pd_op.divide(%93, %94) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<1xf32>
  %96 = pd_op.full_int_array() {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/", value = []} : tensor<0xi64>
  %97 = pd_op.reshape(%95, %96) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<f32>
  %98 = pd_op.multiply(%layers.0.q_GRAD_MERGE, %97) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %99 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.9} : tensor<1xf32>
  %100 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.999} : tensor<1xf32>
  %101 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 1.0e-08} : tensor<1xf32>
  %102, %103, %104, %105, %106, %107, %108 = pd_op.adamw_(%layers.0.q, %98, %learning_rate_0, %layers.0.q_moment1_0, %layers.0.q_moment2_0, %0, %layers.0.q_beta1_pow_acc_0, %layers.0.q_beta2_pow_acc_0, %layers.0.q_fp32_master_0, %0, %99, %100, %101) {coeff = 0.01, job = "optimizer", multi_precision = true, op_role = "optimize", struct_name = "/layer_0/", with_decay = true} : tensor<4x4xbf16>, tensor<4x4xf32>, tensor<4x4xf32>, none, tensor<1xf32>, tensor<1xf32>, tensor<4x4xf32>
  %109 = pd_op.multiply(%layers.0.k_GRAD_MERGE, %97) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %110 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.9} : tensor<1xf32>
  %111 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.999} : tensor<1xf32>
  %112 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 1.0e-08} : tensor<1xf32>
  %113, %114, %115, %116, %117, %118, %119 = pd_op.adamw_(%layers.0.k, %109, %learning_rate_0, %layers.0.k_moment1_0, %layers.0.k_moment2_0, %0, %layers.0.k_beta1_pow_acc_0, %layers.0.k_beta2_pow_acc_0, %layers.0.k_fp32_master_0, %0, %110, %111, %112) {coeff = 0.01, job = "optimizer", multi_precision = true, op_role = "optimize", struct_name = "/layer_0/", with_decay = true} : tensor<4x4xbf16>, tensor<4x4xf32>, tensor<4x4xf32>, none, tensor<1xf32>, tensor<1xf32>, tensor<4x4xf32>
  %120 = pd_op.multiply(%layers.0.v_GRAD_MERGE, %97) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %121 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.9} : tensor<1xf32>
  %122 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.999} : tensor<1xf32>
  %123 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 1.0e-08} : tensor<1xf32>
  %124, %125, %126, %127, %128, %129, %130 = pd_op.adamw_(%layers.0.v, %120, %learning_rate_0, %layers.0.v_moment1_0, %layers.0.v_moment2_0, %0, %layers.0.v_beta1_pow_acc_0, %layers.0.v_beta2_pow_acc_0, %layers.0.v_fp32_master_0, %0, %121, %122, %123) {coeff = 0.01, job = "optimizer", multi_precision = true, op_role = "optimize", struct_name = "/layer_0/", with_decay = true} : tensor<4x4xbf16>, tensor<4x4xf32>, tensor<4x4xf32>, none, tensor<1xf32>, tensor<1xf32>, tensor<4x4xf32>
  %131 = pd_op.multiply(%layers.1.q_GRAD_MERGE, %97) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %132 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.9} : tensor<1xf32>
  %133 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.999} : tensor<1xf32>
  %134 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 1.0e-08} : tensor<1xf32>
  %135, %136, %137, %138, %139, %140, %141 = pd_op.adamw_(%layers.1.q, %131, %learning_rate_0, %layers.1.q_moment1_0, %layers.1.q_moment2_0, %0, %layers.1.q_beta1_pow_acc_0, %layers.1.q_beta2_pow_acc_0, %layers.1.q_fp32_master_0, %0, %132, %133, %134) {coeff = 0.01, job = "optimizer", multi_precision = true, op_role = "optimize", struct_name = "/layer_1/", with_decay = true} : tensor<4x4xbf16>, tensor<4x4xf32>, tensor<4x4xf32>, none, tensor<1xf32>, tensor<1xf32>, tensor<4x4xf32>
  %142 = pd_op.multiply(%layers.1.k_GRAD_MERGE, %97) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %143 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.9} : tensor<1xf32>
  %144 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.999} : tensor<1xf32>
  %145 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 1.0e-08} : tensor<1xf32>
  %146, %147, %148, %149, %150, %151, %152 = pd_op.adamw_(%layers.1.k, %142, %learning_rate_0, %layers.1.k_moment1_0, %layers.1.k_moment2_0, %0, %layers.1.k_beta1_pow_acc_0, %layers.1.k_beta2_pow_acc_0, %layers.1.k_fp32_master_0, %0, %143, %144, %145) {coeff = 0.01, job = "optimizer", multi_precision = true, op_role = "optimize", struct_name = "/layer_1/", with_decay = true} : tensor<4x4xbf16>, tensor<4x4xf32>, tensor<4x4xf32>, none, tensor<1xf32>, tensor<1xf32>, tensor<4x4xf32>
  %153 = pd_op.multiply(%layers.1.v_GRAD_MERGE, %97) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %154 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.9} : tensor<1xf32>
  %155 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.999} : tensor<1xf32>
  %156 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 1.0e-08} : tensor<1xf32>
  %157, %158, %159, %160, %161, %162, %163 = pd_op.adamw_(%layers.1.v, %153, %learning_rate_0, %layers.1.v_moment1_0, %layers.1.v_moment2_0, %0, %layers.1.v_beta1_pow_acc_0, %layers.1.v_beta2_pow_acc_0, %layers.1.v_fp32_master_0, %0, %154, %155, %156) {coeff = 0.01, job = "optimizer", multi_precision = true, op_role = "optimize", struct_name = "/layer_1/", with_decay = true} : tensor<4x4xbf16>, tensor<4x4xf32>, tensor<4x4xf32>, none, tensor<1xf32>, tensor<1xf32>, tensor<4x4xf32>
  %164 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.0} : tensor<1xf32>
  %165 = pd_op.fill_(%layers.0.q_GRAD_MERGE, %164) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %166 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.0} : tensor<1xf32>
  %167 = pd_op.fill_(%layers.0.k_GRAD_MERGE, %166) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %168 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_0/", value = 0.0} : tensor<1xf32>
  %169 = pd_op.fill_(%layers.0.v_GRAD_MERGE, %168) {job = "optimizer", op_role = "optimize", struct_name = "/layer_0/"} : tensor<4x4xf32>
  %170 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.0} : tensor<1xf32>
  %171 = pd_op.fill_(%layers.1.q_GRAD_MERGE, %170) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %172 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.0} : tensor<1xf32>
  %173 = pd_op.fill_(%layers.1.k_GRAD_MERGE, %172) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
  %174 = pd_op.full() {job = "optimizer", op_role = "optimize", place = "cpu", struct_name = "/layer_1/", value = 0.0} : tensor<1xf32>
  %175 = pd_op.fill_(%layers.1.v_GRAD_MERGE, %174) {job = "optimizer", op_role = "optimize", struct_name = "/layer_1/"} : tensor<4x4xf32>
})
