// RUN: ROUNDTRIP

// CHECK:      !list0 = !pir.list<[tensor<4xf32>]>

// Gradient descent with a master weight, and with momentum.
%half = pd_op.data() {name = "half"} : tensor<4xf16>
%rate = pd_op.data() {name = "rate"} : tensor<f32>
%grad = pd_op.data() {name = "grad"} : tensor<4xf32>
%w = pd_op.data() {name = "w"} : tensor<4xf32>
%half_out, %master_out = pd_op.sgd_(%half, %rate, %grad, %w) {multi_precision = true} : tensor<4xf16>, tensor<4xf32>
%velocity = pd_op.data() {name = "velocity"} : tensor<4xf32>
%null = pir.null() : none
%w_out, %velocity_out, %no_master = pd_op.momentum_(%w, %grad, %velocity, %rate, %null) {mu = 0.5, use_nesterov = true} : tensor<4xf32>, tensor<4xf32>, none

// CHECK:      pd_op.sgd_(%half, %rate, %grad, %w) {multi_precision = true} : tensor<4xf16>, tensor<4xf32>
// CHECK:      [[null:%[0-9]+]] = pir.null() : none
// CHECK-NEXT: pd_op.momentum_(%w, %grad, %velocity, %rate, [[null]]) {mu = 0.5, use_nesterov = true} : tensor<4xf32>, tensor<4xf32>, none

// Adam, and AdamW with its optional state.
%m = pd_op.data() {name = "m"} : tensor<4xf32>
%v = pd_op.data() {name = "v"} : tensor<4xf32>
%pow1 = pd_op.data() {name = "pow1"} : tensor<1xf32>
%pow2 = pd_op.data() {name = "pow2"} : tensor<1xf32>
%beta1 = pd_op.full() {value = 0.9} : tensor<1xf32>
%beta2 = pd_op.full() {value = 0.99} : tensor<1xf32>
%epsilon = pd_op.full() {value = 0.001} : tensor<1xf32>
%adam_w, %adam_m, %adam_v, %adam_max, %adam_pow1, %adam_pow2, %adam_master = pd_op.adam_(%w, %grad, %rate, %m, %v, %null, %pow1, %pow2, %null, %null, %beta1, %beta2, %epsilon) {lazy_mode = true} : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, none, tensor<1xf32>, tensor<1xf32>, none
%v_max = pd_op.data() {name = "v_max"} : tensor<4xf32>
%skip = pd_op.data() {name = "skip"} : tensor<1xi1>
%new_half, %new_m, %new_v, %new_max, %new_pow1, %new_pow2, %new_w = pd_op.adamw_(%half, %grad, %rate, %m, %v, %v_max, %pow1, %pow2, %w, %skip, %beta1, %beta2, %epsilon) {amsgrad = true, coeff = 0.1, multi_precision = true, with_decay = true} : tensor<4xf16>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<1xf32>, tensor<1xf32>, tensor<4xf32>

// CHECK:      [[beta1:%[0-9]+]] = pd_op.full() {value = 0.9} : tensor<1xf32>
// CHECK-NEXT: [[beta2:%[0-9]+]] = pd_op.full() {value = 0.99} : tensor<1xf32>
// CHECK-NEXT: [[epsilon:%[0-9]+]] = pd_op.full() {value = 0.001} : tensor<1xf32>
// CHECK-NEXT: pd_op.adam_(%w, %grad, %rate, %m, %v, [[null]], %pow1, %pow2, [[null]], [[null]], [[beta1]], [[beta2]], [[epsilon]]) {lazy_mode = true} : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, none, tensor<1xf32>, tensor<1xf32>, none
// CHECK:      pd_op.adamw_(%half, %grad, %rate, %m, %v, %v_max, %pow1, %pow2, %w, %skip, [[beta1]], [[beta2]], [[epsilon]]) {amsgrad = true, coeff = 0.1, multi_precision = true, with_decay = true} : tensor<4xf16>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<1xf32>, tensor<1xf32>, tensor<4xf32>

// Loss scaling.
%grads = pir.combine(%grad) : !pir.list<[tensor<4xf32>]>
%scale = pd_op.data() {name = "scale"} : tensor<1xf32>
%unscaled, %found = pd_op.check_finite_and_unscale_(%grads, %scale) : !pir.list<[tensor<4xf32>]>, tensor<1xi1>
%good = pd_op.data() {name = "good"} : tensor<1xi32>
%bad = pd_op.data() {name = "bad"} : tensor<1xi32>
%stop = pd_op.full() {value = 0} : tensor<1xi64>
%zeroed, %new_scale, %new_good, %new_bad = pd_op.update_loss_scaling_(%unscaled, %found, %scale, %good, %bad, %stop) {incr_every_n_steps = 500, incr_ratio = 4.0} : !pir.list<[tensor<4xf32>]>, tensor<1xf32>, tensor<1xi32>, tensor<1xi32>

// CHECK:      [[grads:%[0-9]+]] = pir.combine(%grad) : !list0
// CHECK:      [[unscaled:%[0-9]+]], [[found:%[0-9]+]] = pd_op.check_finite_and_unscale_([[grads]], %scale) : !list0, tensor<1xi1>
// CHECK:      [[stop:%[0-9]+]] = pd_op.full() {value = 0} : tensor<1xi64>
// CHECK-NEXT: pd_op.update_loss_scaling_([[unscaled]], [[found]], %scale, %good, %bad, [[stop]]) {incr_every_n_steps = 500, incr_ratio = 4.0} : !list0, tensor<1xf32>, tensor<1xi32>, tensor<1xi32>
