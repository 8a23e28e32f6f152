// RUN: PATTERN=FuseRotary --dce --check-each | filecheck %s

// The heads come before the positions.
%x = pd_op.data() {name = "halves"} : tensor<2x5x3x4xf32>
%sin = pd_op.data() {name = "sin"} : tensor<3x4xf32>
%cos = pd_op.data() {name = "cos"} : tensor<3x4xf32>
%i0 = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%i2 = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%i4 = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
%a = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%b = pd_op.slice(%x, %i2, %i4) {axes = [3]} : tensor<2x5x3x2xf32>
%sign = pd_op.full() {value = -1.0} : tensor<f32>
%n = pd_op.multiply(%b, %sign) : tensor<2x5x3x2xf32>
%halves = pir.combine(%n, %a) : !pir.list<[tensor<2x5x3x2xf32>, tensor<2x5x3x2xf32>]>
%last = pd_op.full() {value = -1} : tensor<1xi32>
%turned = pd_op.concat(%halves, %last) : tensor<2x5x3x4xf32>
%p = pd_op.multiply(%x, %cos) : tensor<2x5x3x4xf32>
%q = pd_op.multiply(%turned, %sin) : tensor<2x5x3x4xf32>
%y = pd_op.add(%p, %q) : tensor<2x5x3x4xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "halves"
// CHECK: pd_op.transpose(%halves) {perm = [0, 2, 1, 3]}
// CHECK: pd_op.fused_rotary_position_embedding({{.*}}use_neox_rotary_style = false

// -----

// Each row has positions of its own.
%x = pd_op.data() {name = "by_row"} : tensor<2x5x3x4xf32>
%sin = pd_op.data() {name = "sin"} : tensor<2x1x3x4xf32>
%cos = pd_op.data() {name = "cos"} : tensor<2x1x3x4xf32>
%i0 = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%i2 = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%i4 = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
%a = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%b = pd_op.slice(%x, %i2, %i4) {axes = [3]} : tensor<2x5x3x2xf32>
%sign = pd_op.full() {value = -1.0} : tensor<f32>
%n = pd_op.multiply(%b, %sign) : tensor<2x5x3x2xf32>
%halves = pir.combine(%n, %a) : !pir.list<[tensor<2x5x3x2xf32>, tensor<2x5x3x2xf32>]>
%last = pd_op.full() {value = -1} : tensor<1xi32>
%turned = pd_op.concat(%halves, %last) : tensor<2x5x3x4xf32>
%p = pd_op.multiply(%x, %cos) : tensor<2x5x3x4xf32>
%q = pd_op.multiply(%turned, %sin) : tensor<2x5x3x4xf32>
%y = pd_op.add(%p, %q) : tensor<2x5x3x4xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "by_row"
// CHECK: pd_op.fused_rotary_position_embedding({{.*}} : tensor<1x6x5x4xf32>

// -----

// Each head has tables of its own.
%x = pd_op.data() {name = "by_head"} : tensor<2x5x3x4xf32>
%sin = pd_op.data() {name = "sin"} : tensor<5x3x4xf32>
%cos = pd_op.data() {name = "cos"} : tensor<5x3x4xf32>
%i0 = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%i2 = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%i4 = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
%a = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%b = pd_op.slice(%x, %i2, %i4) {axes = [3]} : tensor<2x5x3x2xf32>
%sign = pd_op.full() {value = -1.0} : tensor<f32>
%n = pd_op.multiply(%b, %sign) : tensor<2x5x3x2xf32>
%halves = pir.combine(%n, %a) : !pir.list<[tensor<2x5x3x2xf32>, tensor<2x5x3x2xf32>]>
%last = pd_op.full() {value = -1} : tensor<1xi32>
%turned = pd_op.concat(%halves, %last) : tensor<2x5x3x4xf32>
%p = pd_op.multiply(%x, %cos) : tensor<2x5x3x4xf32>
%q = pd_op.multiply(%turned, %sin) : tensor<2x5x3x4xf32>
%y = pd_op.add(%p, %q) : tensor<2x5x3x4xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "by_head"
// CHECK-NOT: rotary
// CHECK: pir.shadow_output

// -----

// No half changes its sign.
%x = pd_op.data() {name = "unsigned"} : tensor<2x5x3x4xf32>
%sin = pd_op.data() {name = "sin"} : tensor<3x4xf32>
%cos = pd_op.data() {name = "cos"} : tensor<3x4xf32>
%i0 = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%i2 = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%i4 = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
%a = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%b = pd_op.slice(%x, %i2, %i4) {axes = [3]} : tensor<2x5x3x2xf32>
%sign = pd_op.full() {value = 2.0} : tensor<f32>
%n = pd_op.multiply(%b, %sign) : tensor<2x5x3x2xf32>
%halves = pir.combine(%n, %a) : !pir.list<[tensor<2x5x3x2xf32>, tensor<2x5x3x2xf32>]>
%last = pd_op.full() {value = -1} : tensor<1xi32>
%turned = pd_op.concat(%halves, %last) : tensor<2x5x3x4xf32>
%p = pd_op.multiply(%x, %cos) : tensor<2x5x3x4xf32>
%q = pd_op.multiply(%turned, %sin) : tensor<2x5x3x4xf32>
%y = pd_op.add(%p, %q) : tensor<2x5x3x4xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "unsigned"
// CHECK-NOT: rotary
// CHECK: pir.shadow_output

// -----

// Both halves are the first.
%x = pd_op.data() {name = "twice"} : tensor<2x5x3x4xf32>
%sin = pd_op.data() {name = "sin"} : tensor<3x4xf32>
%cos = pd_op.data() {name = "cos"} : tensor<3x4xf32>
%i0 = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%i2 = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%i4 = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
%a = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%b = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%sign = pd_op.full() {value = -1.0} : tensor<f32>
%n = pd_op.multiply(%b, %sign) : tensor<2x5x3x2xf32>
%halves = pir.combine(%n, %a) : !pir.list<[tensor<2x5x3x2xf32>, tensor<2x5x3x2xf32>]>
%last = pd_op.full() {value = -1} : tensor<1xi32>
%turned = pd_op.concat(%halves, %last) : tensor<2x5x3x4xf32>
%p = pd_op.multiply(%x, %cos) : tensor<2x5x3x4xf32>
%q = pd_op.multiply(%turned, %sin) : tensor<2x5x3x4xf32>
%y = pd_op.add(%p, %q) : tensor<2x5x3x4xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "twice"
// CHECK-NOT: rotary
// CHECK: pir.shadow_output

// -----

// The op would give a learnt table no gradient.
%x = pd_op.data() {name = "learnt"} : tensor<2x5x3x4xf32>
%sin = pir.parameter() {parameter_name = "sin"} : tensor<3x4xf32>
%cos = pd_op.data() {name = "cos"} : tensor<3x4xf32>
%i0 = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%i2 = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%i4 = pd_op.full_int_array() {value = [4]} : tensor<1xi64>
%a = pd_op.slice(%x, %i0, %i2) {axes = [3]} : tensor<2x5x3x2xf32>
%b = pd_op.slice(%x, %i2, %i4) {axes = [3]} : tensor<2x5x3x2xf32>
%sign = pd_op.full() {value = -1.0} : tensor<f32>
%n = pd_op.multiply(%b, %sign) : tensor<2x5x3x2xf32>
%halves = pir.combine(%n, %a) : !pir.list<[tensor<2x5x3x2xf32>, tensor<2x5x3x2xf32>]>
%last = pd_op.full() {value = -1} : tensor<1xi32>
%turned = pd_op.concat(%halves, %last) : tensor<2x5x3x4xf32>
%p = pd_op.multiply(%x, %cos) : tensor<2x5x3x4xf32>
%q = pd_op.multiply(%turned, %sin) : tensor<2x5x3x4xf32>
%y = pd_op.add(%p, %q) : tensor<2x5x3x4xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "learnt"
// CHECK-NOT: rotary
// CHECK: pir.shadow_output
