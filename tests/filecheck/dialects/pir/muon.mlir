// RUN: ROUNDTRIP

%w = pd_op.data() {name = "w"} : tensor<2x4x6xf32>
%grad = pd_op.data() {name = "grad"} : tensor<2x4x6xf32>
%velocity = pd_op.data() {name = "velocity"} : tensor<2x4x6xf32>
%none = pir.null() : none
%next, %direction = pir.momentum_direction_(%w, %grad, %velocity, %none) {mu = 0.5} : tensor<2x4x6xf32>, tensor<2x4x6xf32>
%step = pir.orthogonalize(%direction) {steps = 3} : tensor<2x4x6xf32>

// CHECK: pir.momentum_direction_(%w, %grad, %velocity, {{.*}}mu = 0.5
// CHECK: pir.orthogonalize(%{{.*}}) {steps = 3} : tensor<2x4x6xf32>
