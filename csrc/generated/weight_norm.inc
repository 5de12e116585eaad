// Generated from the rule weight_norm. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars&, Coefficients&) {
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients&, Floats* x, const Floats*, Floats* terms) {
    const Floats param_ = x[0];
    terms[0] = param_ * param_;
    terms[1] = splat(float(0.0));
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_weight_norm_per_tensor_0, fusedopt_weight_norm_elementwise_0)

}  // namespace fusedopt
