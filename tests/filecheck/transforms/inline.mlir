// RUN: OPT --inline | filecheck %s

func.func private @layer(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = pd_op.tanh(%x) {struct_name = @place} : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
func.func private @twice(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %a = func.call @layer(%x) {place = "/first/"} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %b = func.call @layer(%a) {place = "/second/"} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  func.return %b : tensor<4x8xf32>
}
func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = func.call @twice(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK:      %x = pd_op.data
// CHECK-NEXT: %0 = pd_op.tanh(%x) {struct_name = "/first/"}
// CHECK-NEXT: %1 = pd_op.tanh(%0) {struct_name = "/second/"}
// CHECK-NEXT: pir.shadow_output(%1)

// -----

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
// expected-error @below {{there is no function @layer}}
%y = func.call @layer(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>

// -----

func.func private @layer(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = pd_op.tanh(%x) {struct_name = @place} : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
%x = pd_op.data() {name = "x"} : tensor<8xf32>
// expected-error @below {{the types of this call are not those of @layer}}
%y = func.call @layer(%x) : (tensor<8xf32>) -> tensor<4x8xf32>

// -----

func.func private @again(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  // expected-error @below {{@again calls itself}}
  %y = func.call @again(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%y = func.call @again(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
