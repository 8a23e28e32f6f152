// RUN: pir-opt --split-input-file --verify-diagnostics %s

%w = pd_op.data() {name = "w"} : tensor<4xf32>
%rate = pd_op.data() {name = "rate"} : tensor<f32>
%grad = pd_op.data() {name = "grad"} : tensor<4xi32>
// expected-error @below {{grad should hold floats, not int32}}
%w_out, %master = pd_op.sgd_(%w, %rate, %grad) : tensor<4xf32>, none

// -----

%w = pd_op.data() {name = "w"} : tensor<4xf32>
%rate = pd_op.data() {name = "rate"} : tensor<f32>
%grad = pd_op.data() {name = "grad"} : tensor<3xf32>
// expected-error @below {{grad is 3xf32, but param is 4xf32}}
%w_out, %master = pd_op.sgd_(%w, %rate, %grad) : tensor<4xf32>, none

// -----

%w = pd_op.data() {name = "w"} : tensor<4xf32>
%rate = pd_op.data() {name = "rate"} : tensor<2xf32>
%grad = pd_op.data() {name = "grad"} : tensor<4xf32>
// expected-error @below {{learning_rate should have one element, but it is 2xf32}}
%w_out, %master = pd_op.sgd_(%w, %rate, %grad) : tensor<4xf32>, none

// -----

%w = pd_op.data() {name = "w"} : tensor<4xf32>
%grad = pd_op.data() {name = "grad"} : tensor<4xf32>
%v = pd_op.data() {name = "v"} : tensor<4xf32>
%rate = pd_op.data() {name = "rate"} : tensor<f32>
// expected-error @below {{regularization_method should be l2_decay or empty}}
%w_out, %v_out, %master = pd_op.momentum_(%w, %grad, %v, %rate) {regularization_method = "l1_decay"} : tensor<4xf32>, tensor<4xf32>, none

// -----

%w = pd_op.data() {name = "w"} : tensor<4xf32>
%c = pd_op.full() {value = 0.5} : tensor<1xf32>
%null = pir.null() : none
// expected-error @below {{amsgrad needs moment2_max}}
%w_out, %m, %v, %v_max, %pow1, %pow2, %master = pd_op.adam_(%w, %w, %c, %w, %w, %null, %c, %c, %null, %null, %c, %c, %c) {amsgrad = true} : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, none, tensor<1xf32>, tensor<1xf32>, none

// -----

%grad = pd_op.data() {name = "grad"} : tensor<4xf32>
%grads = pir.combine(%grad) : !pir.list<[tensor<4xf32>]>
%scale = pd_op.data() {name = "scale"} : tensor<2xf32>
// expected-error @below {{scale should have one element, but it is 2xf32}}
%out, %found = pd_op.check_finite_and_unscale_(%grads, %scale) : !pir.list<[tensor<4xf32>]>, tensor<1xi1>

// -----

%grad = pd_op.data() {name = "grad"} : tensor<4xi32>
%grads = pir.combine(%grad) : !pir.list<[tensor<4xi32>]>
%scale = pd_op.data() {name = "scale"} : tensor<1xf32>
// expected-error @below {{the list should hold floats}}
%out, %found = pd_op.check_finite_and_unscale_(%grads, %scale) : !pir.list<[tensor<4xi32>]>, tensor<1xi1>

// -----

%grads = pir.combine() : !pir.list<[]>
%found = pd_op.data() {name = "found"} : tensor<1xi1>
%scale = pd_op.data() {name = "scale"} : tensor<1xf32>
%steps = pd_op.data() {name = "steps"} : tensor<2xi32>
%stop = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{in_good_steps should have one element, but it is 2xi32}}
%out, %new_scale, %good, %bad = pd_op.update_loss_scaling_(%grads, %found, %scale, %steps, %steps, %stop) : !pir.list<[]>, tensor<1xf32>, tensor<2xi32>, tensor<2xi32>

// -----

%grads = pir.combine() : !pir.list<[]>
%found = pd_op.data() {name = "found"} : tensor<1xf32>
%scale = pd_op.data() {name = "scale"} : tensor<1xf32>
%steps = pd_op.data() {name = "steps"} : tensor<1xi32>
%stop = pd_op.full() {value = 0} : tensor<1xi64>
// expected-error @below {{found_infinite should be bool, not float32}}
%out, %new_scale, %good, %bad = pd_op.update_loss_scaling_(%grads, %found, %scale, %steps, %steps, %stop) : !pir.list<[]>, tensor<1xf32>, tensor<1xi32>, tensor<1xi32>
