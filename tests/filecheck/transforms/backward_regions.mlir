// RUN: OPT --backward | filecheck %s

// Both branches run. Each reads the weight through a `where`, so that no gradient comes back unless it is taken.
%w = pir.parameter() {parameter_name = "w"} : tensor<f32>
%flag = pd_op.data() {name = "flag"} : tensor<i1>
%y = pd_op.if(%flag) : tensor<f32> ({
  %a = pd_op.sin(%w) : tensor<f32>
  pir.yield(%a)
}, {
  %b = pd_op.tanh(%w) : tensor<f32>
  pir.yield(%b)
})
pir.shadow_output(%y) {output_name = "loss"}

// CHECK-NOT: pd_op.if
// CHECK: %[[GUARDED:[0-9]+]] = pd_op.where({{.*}}, %w,
// CHECK-NEXT: pd_op.sin(%[[GUARDED]])
// CHECK: pd_op.tanh_grad
// CHECK: pd_op.sin_grad
// CHECK: output_name = "w@GRAD"

// -----

// The body counts in place, and the loop takes two turns.
%w = pir.parameter() {parameter_name = "w"} : tensor<f32>
%zero = pd_op.full() {value = 0} : tensor<1xi64>
%two = pd_op.full() {value = 2} : tensor<1xi64>
%first = pd_op.less_than(%zero, %two) : tensor<1xi1>
%n, %y = pd_op.while(%first, %zero, %w) : tensor<1xi64>, tensor<f32> ({
^bb0(%i: tensor<1xi64>, %h: tensor<f32>):
  %j = pd_op.increment_(%i) {value = 1.0} : tensor<1xi64>
  %next = pd_op.cos(%h) : tensor<f32>
  %more = pd_op.less_than(%j, %two) : tensor<1xi1>
  pir.yield(%more, %j, %next)
})
pir.shadow_output(%y) {output_name = "loss"}

// CHECK: pd_op.cos(
// CHECK: pd_op.cos(
// CHECK-NOT: pd_op.cos(
// CHECK: output_name = "w@GRAD"

// -----

%w = pir.parameter() {parameter_name = "w"} : tensor<f32>
%flag = pd_op.data() {name = "flag"} : tensor<i1>
%count = pd_op.full() {value = 0} : tensor<1xi64>
%y = pd_op.if(%flag) : tensor<f32> ({
  // expected-error @+1 {{a branch writes over an outer tensor}}
  %c = pd_op.increment_(%count) : tensor<1xi64>
  pir.yield(%w)
}, {
  pir.yield(%w)
})
pir.shadow_output(%y) {output_name = "loss"}
